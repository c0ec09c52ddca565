"""One module for each page. Each asks the store, and fills the template of its name."""
