"""What stands behind a session: its options, its values, and where its programs come from."""
