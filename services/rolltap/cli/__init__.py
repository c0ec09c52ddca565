"""The `rolltap` command. Each command imports its service only when it runs, so that extras stay optional."""
