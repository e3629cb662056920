"""Write and execute XIR's .xmodel files, which AMD's compiler reads."""
