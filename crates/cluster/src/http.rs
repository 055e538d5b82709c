//! Read-only pages, for probes and for Prometheus.
//!
//! A client that is slow or silent holds one of a few places, and loses it to a newer client when
//! they are all taken, so it cannot starve a probe.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::{ALLOW, CONTENT_TYPE};
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, spawn_blocking};
use tower::BoxError;

use crate::Network;

const MOST_CONNECTIONS: usize = 32;
const LARGEST_REQUEST: usize = 8 << 10;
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

/// Answers `GET` and `HEAD` for ever, and gives the address that it bound.
///
/// `page` gets the path without its query, and may block.
pub fn serve(
    network: &Network,
    address: SocketAddr,
    page: impl Fn(&str) -> Option<Page> + Send + Sync + 'static,
) -> io::Result<SocketAddr> {
    let listener = network.0.block_on(TcpListener::bind(address))?;
    let bound = listener.local_addr()?;
    network.0.spawn(accept(listener, Arc::new(page)));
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
        let pages = Arc::clone(&pages);
        let service = service_fn(move |request| respond(request, Arc::clone(&pages)));
        let exchange = (http1::Builder::new().keep_alive(false).max_buf_size(LARGEST_REQUEST))
            .serve_connection(TokioIo::new(client), service);
        open.push_back(tokio::spawn(tokio::time::timeout(LONGEST_CONNECTION, exchange)));
        // Each client gets its turn before a flood of newer ones can push it out.
        tokio::task::yield_now().await;
    }
}

async fn respond(
    request: Request<Incoming>,
    pages: Arc<Pages>,
) -> Result<Response<String>, BoxError> {
    let found = if matches!(*request.method(), Method::GET | Method::HEAD) {
        spawn_blocking(move || pages(request.uri().path())).await?.ok_or(StatusCode::NOT_FOUND)
    } else {
        Err(StatusCode::METHOD_NOT_ALLOWED)
    };
    let (status, content_type, body) = match found {
        Ok(page) if page.is_ok => (StatusCode::OK, page.content_type, page.body),
        Ok(page) => (StatusCode::SERVICE_UNAVAILABLE, page.content_type, page.body),
        Err(status) => (status, "text/plain", format!("{status}\n")),
    };
    let response = Response::builder().status(status).header(CONTENT_TYPE, content_type);
    Ok(response.header(ALLOW, "GET, HEAD").body(body)?)
}
