"""Starting and stopping a service, and what its process owns: tasks, memory and files."""
