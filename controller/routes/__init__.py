"""What a controller answers, over HTTP and on its links."""
