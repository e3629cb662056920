"""Write a model in the layout that optimum and sentence-transformers load."""
