"""The server side of a task: executor, handle table, resources and peer transfers. Private."""
