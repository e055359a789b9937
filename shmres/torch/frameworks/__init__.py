"""All that knows Lightning or Accelerate, or reads the stack. None of them is imported here."""
