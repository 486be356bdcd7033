"""Array backends: how the elements of each kind of array are read and written."""
