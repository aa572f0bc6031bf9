"""Start-up checks that compare a fast or parallel path with the plain one."""
