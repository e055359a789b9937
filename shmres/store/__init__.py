"""What every resource shares: names, segments, lifetimes, handles and value types."""
