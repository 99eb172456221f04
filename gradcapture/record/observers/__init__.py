"""The parts of the recorder that each follow one thing: parameters, gradients, collectives, markers, ..."""
