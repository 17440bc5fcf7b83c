"""The artifact: a movable folder that holds a program, its tokenizer and its builds. docs/artifact.md has the format."""
