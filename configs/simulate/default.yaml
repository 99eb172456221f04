world_size: null # off; a number simulates ranks of a world of that size
ranks: [0]
tensors: real # fake allocates no memory for the model
