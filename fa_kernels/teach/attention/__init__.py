"""Pictures and instruments for the chapter on flash attention. Import each module by name."""
