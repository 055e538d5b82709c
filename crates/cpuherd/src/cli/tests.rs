//! The command line, against its own help, the manual and earlier releases. Nothing is run.

use clap::builder::PossibleValue;
use clap::error::ErrorKind;
use clap::{Arg, CommandFactory};
use cpuherd_fixtures::manual::{Page, calls, spans};
use cpuherd_fixtures::releases::Release;

use super::*;

/// Returns how many calls of cpuherd `line` has.
fn assert_parses(line: &str, source: &str) -> usize {
    let calls = calls(line);
    for call in &calls {
        if let Err(error) = Cli::try_parse_from(call) {
            assert!(!error.use_stderr(), "{source}: {line}\n{error}");
        }
    }
    calls.len()
}

#[test]
fn every_help_has_examples_that_parse() {
    let program = Cli::command();
    for command in program.get_subcommands().chain([&program]) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let (help, name) = (help.replace("\\\n", ""), command.get_name());
        let lines = help.lines().skip_while(|line| !line.starts_with("Example"));
        let count: usize = lines.map(|line| assert_parses(line, name)).sum();
        assert!(count > 0, "{name} has no example");
    }
}

#[test]
fn every_command_in_the_manuals_code_blocks_parses() {
    let in_page = |page: Page| -> usize {
        page.examples().iter().map(|example| assert_parses(&example.line, &page.name)).sum()
    };
    let count: usize = Page::all().into_iter().map(in_page).sum();
    assert!(count >= 30, "only {count} were found");
}

/// In a sentence a command is seldom whole, and has words such as `NAME` for its values.
#[test]
fn every_command_and_flag_in_the_manuals_sentences_exists() {
    let program = Cli::command();
    for page in Page::all() {
        for span in spans(&page.prose()) {
            let is_short = span.split_once(" -").is_some_and(|(name, _)| {
                program.get_subcommands().any(|command| command.get_name() == name)
            });
            let line = if is_short { format!("cpuherd {span}") } else { span.to_owned() };
            for call in
                Some(&line).filter(|it| it.starts_with("cpuherd ")).iter().flat_map(|it| calls(it))
            {
                let kind = Cli::try_parse_from(call).err().map(|error| error.kind());
                let unknown = [ErrorKind::UnknownArgument, ErrorKind::InvalidSubcommand].map(Some);
                assert!(!unknown.contains(&kind), "{}: {span}", page.name);
            }
        }
    }
}

/// Each way to write an argument, such as `-o json`.
fn spellings(argument: &Arg) -> Vec<String> {
    let longs =
        argument.get_long().into_iter().chain(argument.get_all_aliases().unwrap_or_default());
    let shorts = argument.get_all_short_aliases().unwrap_or_default();
    let shorts = argument.get_short().into_iter().chain(shorts);
    let mut flags: Vec<_> = longs.map(|long| format!(" --{long}")).collect();
    flags.extend(shorts.map(|short| format!(" -{short}")));
    flags.extend(argument.is_positional().then(String::new));
    if !argument.get_action().takes_values() {
        return flags;
    }
    let choices = argument.get_possible_values();
    let mut values: Vec<_> = choices.iter().flat_map(PossibleValue::get_name_and_aliases).collect();
    values.extend(values.is_empty().then_some("VALUE"));
    flags
        .iter()
        .flat_map(|flag| values.iter().map(move |value| format!("{flag} {value}")))
        .collect()
}

#[test]
fn each_releases_commands_flags_and_values_are_still_there() {
    let program = Cli::command();
    let of = |command: &clap::Command| {
        let arguments = command.get_arguments().flat_map(spellings).chain([String::new()]);
        let names: Vec<_> = command.get_all_aliases().chain([command.get_name()]).collect();
        let lines =
            arguments.flat_map(|rest| names.iter().map(move |name| format!("{name}{rest}")));
        lines.collect::<Vec<_>>()
    };
    let now = program.get_subcommands().chain([&program]).flat_map(of).collect();
    for release in Release::all() {
        release.assert_names_kept("flags.txt", &now);
        for line in release.text("commands.sh").lines().filter(|line| !line.starts_with('#')) {
            assert_eq!(assert_parses(line, "commands.sh"), 1, "{line}");
        }
    }
}
