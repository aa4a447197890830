//! The server at its process's limits: file descriptors, file sizes and a log that nobody reads.
