"""Quality and speed, measured on the compiled artifact."""
