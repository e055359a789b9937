"""What watches over worker processes without the GIL."""
