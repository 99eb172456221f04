"""The private APIs of Dynamo, AOTAutograd, Inductor and FX."""
