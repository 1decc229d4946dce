"""From PTX text to the tables that the core runs."""
