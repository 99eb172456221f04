"""What is known of each training framework: `adapter` asks the questions, and `registry` lists who answers them."""
