"""Files of prompts, as people save them."""
