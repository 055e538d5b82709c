//! The `--cpus` and `--memory` flags that `run` and `resize` share.

use clap::Args;
use cpuherd_engine::Size;
use cpuherd_model::{Bytes, MilliCpu, Quantity};

/// Less than this cannot even hold a process's page tables and stack.
const LEAST_MEMORY: Bytes = Bytes(1 << 20);

#[derive(Clone, Copy, Debug, Args)]
#[group(id = "size")]
pub struct SizeFlags {
    /// A whole number of exclusive CPUs, or a fraction as a limit in the shared pool
    #[arg(long, value_name = "QUANTITY", value_parser = cpus)]
    cpus: Option<MilliCpu>,

    /// The memory limit, such as 256Mi or 4Gi
    #[arg(long, value_name = "QUANTITY", value_parser = memory)]
    memory: Option<Bytes>,
}

impl From<SizeFlags> for Size {
    fn from(flags: SizeFlags) -> Self {
        Self { cpus: flags.cpus, memory: flags.memory }
    }
}

fn cpus(text: &str) -> anyhow::Result<MilliCpu> {
    let cpus = text.parse::<Quantity>()?.to_millis();
    anyhow::ensure!(cpus.0 > 0, "ask for more than none, or leave the flag out");
    Ok(cpus)
}

fn memory(text: &str) -> anyhow::Result<Bytes> {
    let memory = text.parse::<Quantity>()?.to_bytes();
    if memory >= LEAST_MEMORY {
        return Ok(memory);
    }
    match text.strip_suffix('m') {
        Some(number) => anyhow::bail!("m means a thousandth of a byte; did you mean {number}Mi?"),
        None => anyhow::bail!("that is {} bytes; ask for at least {LEAST_MEMORY}", memory.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_that_nothing_could_start_in_is_refused_with_the_likely_meaning() {
        assert!(memory("256m").unwrap_err().to_string().ends_with("did you mean 256Mi?"));
        assert_eq!(
            memory("256").unwrap_err().to_string(),
            "that is 256 bytes; ask for at least 1Mi"
        );
        assert_eq!(memory("1Mi").unwrap(), LEAST_MEMORY);
    }
}
