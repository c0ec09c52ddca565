"""Chat families: for each kind of chat template, how turns are joined and how replies are parsed."""
