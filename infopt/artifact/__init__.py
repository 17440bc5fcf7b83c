"""The artifact: a movable folder that holds a program, its tokenizer and its builds. See docs/artifact.md."""
