"""What the ops' cases are built from: recipes for arrays and Weights, and the cases that all row-wise ops share."""
