"""How two graphs differ in the ops that they ran."""
