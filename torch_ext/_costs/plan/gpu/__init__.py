"""A pretend GPU, on any build of torch. It never touches a real one."""
