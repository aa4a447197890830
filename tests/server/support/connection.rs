//! Raw HTTP connections, for tests that write and read the bytes themselves.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use super::{HANG_TIMEOUT, Server};

/// Reads one whole response, and returns its status code.
pub fn read_status(connection: &mut BufReader<TcpStream>) -> u16 {
    let head = Vec::from_iter(connection.lines().map(Result::unwrap).take_while(|line| !line.is_empty()));
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).expect("the connection is closed");
    connection.read_exact(&mut vec![0; length.parse().unwrap()]).unwrap();
    head[0].split(' ').nth(1).unwrap().parse().unwrap()
}

/// Opens a connection and writes `sent` to it.
pub fn open_request(server: &Server, sent: &str) -> BufReader<TcpStream> {
    let mut connection = TcpStream::connect_timeout(&server.address.parse().unwrap(), HANG_TIMEOUT).unwrap();
    connection.set_read_timeout(Some(HANG_TIMEOUT)).unwrap();
    connection.write_all(sent.as_bytes()).unwrap();
    BufReader::new(connection)
}

/// The status code of `GET /health` on a new connection.
pub fn health_status(server: &Server) -> u16 {
    read_status(&mut open_request(server, "GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"))
}
