//! The logs that `--log` names.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use anyhow::{Context, bail};
use cpuherd_doctor::Log;
use cpuherd_host::NodeSnapshot;

use crate::load;

/// `paths` come oldest first, and `-` is standard input.
pub fn read(paths: &[PathBuf]) -> anyhow::Result<Option<Log>> {
    let mut log = Log::default();
    for path in paths {
        if NodeSnapshot::is_one(path) {
            bail!("{} is a snapshot; give it to --root", path.display());
        }
        let mut read = || {
            if path == "-" {
                read_one(&mut log, load::standard_input())
            } else {
                read_one(&mut log, BufReader::new(File::open(path)?))
            }
        };
        read().with_context(|| format!("cannot read {}", load::name(path)))?;
    }
    Ok((!paths.is_empty()).then_some(log))
}

/// A log that is not plain text must not pass for one without errors.
fn read_one(log: &mut Log, mut source: impl BufRead) -> anyhow::Result<()> {
    match source.fill_buf()? {
        [0x1f, 0x8b, ..] => bail!("it is compressed; pipe it through `zcat` into `--log -`"),
        [0x28, 0xb5, 0x2f, 0xfd, ..]
        | [0xfd, b'7', b'z', ..]
        | [b'P', b'K', 3, 4, ..]
        | [b'B', b'Z', b'h', ..] => {
            bail!("it is compressed; unpack it first")
        }
        [b'L', b'P', b'K', b'S', ..] => {
            bail!("it is a journal; pipe `journalctl --file FILE` into `--log -`")
        }
        // PowerShell saves what it redirects as UTF-16.
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            Ok(log.read(encoding_rs_io::DecodeReaderBytes::new(source))?)
        }
        _ => Ok(log.read(source)?),
    }
}
