"""`turnout run-batch`: answers a file of requests through the server's routes, and resumes."""
