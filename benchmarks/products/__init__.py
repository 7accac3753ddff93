"""A layer's four products with quantized weights, beside cuBLAS and other libraries, over a sweep of rows."""
