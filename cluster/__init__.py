"""Who is where and how to reach them. Private; `farhand` exports what is public."""
