use cpuherd_host::Root;

use crate::Tree;

#[test]
fn links_and_dots_never_leave_the_root() {
    let (tree, outside) = (Tree::new(), Tree::new());
    let secret = outside.file("secret", "outside").place("secret").display().to_string();
    tree.file(&secret, "inside")
        .link("absolute", &secret)
        .link("a/relative", &format!("../../../../../../../..{secret}"))
        .link("a/chain", "/a/up/absolute")
        .link("a/up", "..");
    let root = tree.root();
    for path in ["/absolute", "/a/relative", "/a/chain", &format!("/../../..{secret}")] {
        assert_eq!(root.read_text(path).unwrap(), "inside", "{path}");
    }
    root.write("/a/chain", "new").unwrap();
    assert_eq!(root.read_text(&secret).unwrap(), "new");
    assert_eq!(outside.root().read_text("/secret").unwrap(), "outside");
    assert_eq!(root.read_link("/a/up/a/up").unwrap().to_str(), Some(".."));
    assert_eq!(root.list("/a/up/a").unwrap(), ["chain", "relative", "up"]);
}

#[test]
fn an_error_names_the_file_and_nothing_blocks() {
    let tree = Tree::new();
    tree.link("loop", "/loop").file("folder/file", "");
    rustix::fs::mkfifoat(rustix::fs::CWD, tree.place("pipe"), rustix::fs::Mode::RWXU).unwrap();
    let root = tree.root();
    for (path, is_absent) in [("/loop", false), ("/pipe", false), ("/folder", false), ("/no", true)]
    {
        for error in [root.read(path).unwrap_err(), root.write(path, "x").unwrap_err()] {
            assert_eq!((&error.path, error.is_absent()), (&root.shown(path), is_absent));
        }
    }
    assert_eq!(root.read_optional("/folder/file/below").unwrap(), None);
    assert!(Root::new(&tree.place("folder/file")).is_err());
}
