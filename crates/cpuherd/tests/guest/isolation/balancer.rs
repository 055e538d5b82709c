//! Stands in for irqbalance, to hear each order that cpuherd gives it.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};

const FOLDER: &str = "/run/irqbalance";

pub struct Balancer(Arc<Mutex<Vec<String>>>);

impl Balancer {
    pub fn start() -> Self {
        fs::create_dir(FOLDER).unwrap();
        let socket = format!("{FOLDER}/irqbalance{}.sock", std::process::id());
        let (listener, orders) = (UnixListener::bind(socket).unwrap(), Arc::default());
        let heard: Arc<Mutex<Vec<_>>> = Arc::clone(&orders);
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let mut buffer = [0; 500];
                let length = stream.read(&mut buffer).unwrap();
                match std::str::from_utf8(&buffer[..length]).unwrap() {
                    "setup" => stream.write_all(b"SLEEP 10 BANNED 00000000").unwrap(),
                    order => {
                        // irqbalance 1.8 reads on past the message, up to a space.
                        let order = order.strip_suffix(' ').unwrap_or("unterminated");
                        heard.lock().unwrap().push(order.to_owned());
                    }
                }
            }
        });
        Self(orders)
    }

    /// All that it has been told.
    pub fn orders(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }
}

impl Drop for Balancer {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(FOLDER);
    }
}
