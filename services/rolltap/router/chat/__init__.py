"""Chat: messages become a prompt through the template, and chunks become a message through the parser."""
