"""Language models behind pure functions, and the Hugging Face folders that they come from."""
