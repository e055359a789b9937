"""What every resource shares: names, segments, lifetimes and handles."""
