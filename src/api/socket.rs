//! The listening socket, which is a TCP port or a Unix socket.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixSocket, UnixStream};

/// The listen backlog. The system caps it at `somaxconn`.
const BACKLOG: u32 = 32_767;

/// A client's connection.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {
    /// Makes closing the connection discard what the client has not read.
    fn discard_unsent(&self) {}
}

impl Stream for UnixStream {}

impl Stream for TcpStream {
    /// With a zero linger time, closing sends a reset, which frees the kernel's buffer too.
    fn discard_unsent(&self) {
        let _ = self.set_zero_linger();
    }
}

pub enum Listener {
    Tcp(TcpListener, SocketAddr),
    /// The file is removed when this is dropped.
    Unix(UnixListener, PathBuf),
}

impl Listener {
    /// This and [`Self::unix`] must be called within a runtime.
    pub fn tcp(host: &str, port: u16) -> io::Result<Self> {
        let listener = std::net::TcpListener::bind((host, port))?;
        let address = listener.local_addr()?;
        listener.set_nonblocking(true)?;
        // Calling `listen` again replaces the standard library's small backlog.
        Ok(Self::Tcp(TcpSocket::from_std_stream(OwnedFd::from(listener).into()).listen(BACKLOG)?, address))
    }

    /// Replaces a socket that a killed server has left behind, but no other file.
    pub fn unix(path: &Path) -> io::Result<Self> {
        let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
        let connect = || std::os::unix::net::UnixStream::connect(path);
        if is_socket && connect().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
            std::fs::remove_file(path)?;
        }
        let socket = UnixSocket::new_stream()?;
        socket.bind(path)?;
        Ok(Self::Unix(socket.listen(BACKLOG)?, path.into()))
    }

    /// `None` for a Unix socket.
    pub fn address(&self) -> Option<SocketAddr> {
        if let Self::Tcp(_, address) = self { Some(*address) } else { None }
    }

    /// The line that the log gets when the model is ready. It ends with the address, which scripts read.
    pub fn ready_line(&self) -> String {
        match self {
            Self::Tcp(_, address) => {
                let local = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), address.port());
                let link = if address.ip().is_unspecified() { local } else { *address };
                format!(
                    "ready, with the playground at http://{link}/ and the API at http://{link}/v1; listening on http://{address}"
                )
            }
            Self::Unix(_, path) => {
                format!("ready, with the playground at / and the API at /v1; listening on unix:{}", path.display())
            }
        }
    }

    pub async fn accept(&self) -> io::Result<Box<dyn Stream>> {
        Ok(match self {
            Self::Unix(listener, _) => Box::new(listener.accept().await?.0),
            Self::Tcp(listener, _) => {
                let (stream, _) = listener.accept().await?;
                // Nagle's algorithm would delay the small write of each token. If this fails, tokens only arrive later.
                let _ = stream.set_nodelay(true);
                Box::new(stream)
            }
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
            let _ = std::fs::remove_file(path);
        }
    }
}
