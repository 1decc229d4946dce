"""The layouts behind the pictures of lesson 1's first exercise."""

PUZZLES = {"a": "(3,5):(1,4)", "b": "(4,4):(16,2)", "c": "(3,6):(2,0)"}
