//! Read-only pages, for probes and for Prometheus.
//!
//! A client that is slow or silent holds one of a few places, and loses it to a newer client when
//! they are all taken, so it cannot starve a probe.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use http::StatusCode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

const MOST_CONNECTIONS: usize = 32;
const LARGEST_REQUEST: usize = 8 << 10;
const MOST_HEADERS: usize = 64;
const LONGEST_CONNECTION: Duration = Duration::from_secs(10);
/// After a failure to accept, such as a lack of descriptors, which would otherwise spin.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Page {
    /// Status 200, or else 503.
    pub is_ok: bool,
    pub content_type: &'static str,
    pub body: String,
}

type Pages = dyn Fn(&str) -> Option<Page> + Send + Sync;

/// Answers `GET` and `HEAD` on a thread of its own, for ever, and gives the address that it bound.
///
/// `page` gets the path without its query. Every client waits while it runs.
pub fn serve(
    address: SocketAddr,
    page: impl Fn(&str) -> Option<Page> + Send + Sync + 'static,
) -> io::Result<SocketAddr> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(TcpListener::bind(address))?;
    let bound = listener.local_addr()?;
    thread::Builder::new()
        .name("http".into())
        .spawn(move || runtime.block_on(accept(listener, Arc::new(page))))?;
    Ok(bound)
}

async fn accept(listener: TcpListener, pages: Arc<Pages>) {
    let mut open: VecDeque<JoinHandle<_>> = VecDeque::new();
    loop {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(PAUSE).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() == MOST_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        let exchange = exchange(client, Arc::clone(&pages));
        open.push_back(tokio::spawn(tokio::time::timeout(LONGEST_CONNECTION, exchange)));
        // Each client gets its turn before a flood of newer ones can push it out.
        tokio::task::yield_now().await;
    }
}

async fn exchange(mut client: TcpStream, pages: Arc<Pages>) -> io::Result<()> {
    let mut request = vec![0; LARGEST_REQUEST];
    let mut length = 0;
    loop {
        match client.read(&mut request[length..]).await? {
            0 => return Ok(()),
            count => length += count,
        }
        if let Some(response) = respond(&request[..length], &*pages) {
            return client.write_all(response.as_bytes()).await;
        }
    }
}

/// `None` while more of the request is to come.
fn respond(bytes: &[u8], pages: &Pages) -> Option<String> {
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let found = match request.parse(bytes) {
        Ok(httparse::Status::Partial) if bytes.len() < LARGEST_REQUEST => return None,
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            Err(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE)
        }
        Err(_) => Err(StatusCode::BAD_REQUEST),
        Ok(_) if matches!(request.method, Some("GET" | "HEAD")) => {
            let path = request.path.and_then(|target| target.split('?').next());
            path.and_then(pages).ok_or(StatusCode::NOT_FOUND)
        }
        Ok(_) => Err(StatusCode::METHOD_NOT_ALLOWED),
    };
    let (status, content_type, body) = match found {
        Ok(page) if page.is_ok => (StatusCode::OK, page.content_type, page.body),
        Ok(page) => (StatusCode::SERVICE_UNAVAILABLE, page.content_type, page.body),
        Err(status) => (status, "text/plain", format!("{status}\n")),
    };
    Some(format!(
        "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\n\
         Allow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if request.method == Some("HEAD") { "" } else { &body }
    ))
}
