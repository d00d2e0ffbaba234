"""Makes the backend of a process group, and gives it what torch offers only in Python."""

BACKEND_NAME = "myext"
