"""Graph in, graph out. Passes never change their input and never import torch."""
