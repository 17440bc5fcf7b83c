"""The server, bulk jobs, and both on Ray."""
