"""Write and run LiteRT's .tflite files."""
