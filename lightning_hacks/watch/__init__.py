"""Record a real step, probe the recording, and rehearse on a copy. The user's own objects are never changed."""
