"""A Hugging Face Llama under our patch and our backend, beside the stock model, Liger and Inductor."""
