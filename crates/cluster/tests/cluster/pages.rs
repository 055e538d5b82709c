use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use cpuherd_cluster::Network;
use cpuherd_cluster::http::{Page, serve};

fn start() -> SocketAddr {
    let page = |is_ok| Page { is_ok, content_type: "text/plain", body: "text".into() };
    let pages = move |path: &str| ["/up", "/down"].contains(&path).then(|| page(path == "/up"));
    serve(&Network::start().unwrap(), ([127, 0, 0, 1], 0).into(), pages).unwrap()
}

fn ask(address: SocketAddr, request: &str) -> String {
    let (mut client, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    client.write_all(request.as_bytes()).unwrap();
    client.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn only_pages_are_served() {
    let address = start();
    let endless = format!("{:x<8192}", "GET /");
    let cases = [
        ("GET /up?verbose HTTP/1.1\r\n\r\n", "200", "\r\n\r\ntext"),
        ("HEAD /up HTTP/1.1\r\n\r\n", "200", "\r\n\r\n"),
        ("GET /down HTTP/1.0\r\n\r\n", "503", "text"),
        ("GET /other HTTP/1.1\r\n\r\n", "404", "Found\n"),
        ("POST /up HTTP/1.1\r\n\r\n", "405", "Allowed\n"),
        ("\0\r\n\r\n", "400", ""),
        (&endless, "431", ""),
    ];
    for (request, status, ending) in cases {
        let response = ask(address, request);
        assert!(&response[9..12] == status && response.ends_with(ending), "{response}");
    }
}

#[test]
fn silent_clients_make_way_for_a_probe() {
    let address = start();
    let mut silent: Vec<_> = (0..50).map(|_| TcpStream::connect(address).unwrap()).collect();
    assert!(ask(address, "GET /up HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 200"));
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0);
}
