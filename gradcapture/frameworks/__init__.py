"""What is known of each training framework."""
