//! Collects the `use` items and the paths that occur in one module.

use proc_macro2::{Ident, Spacing, TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Meta, UseTree, Visibility};

/// A path as it is written in the source.
#[derive(Clone)]
pub(crate) struct SourcePath {
    pub(crate) segments: Vec<String>,
    pub(crate) line: usize,
}

impl SourcePath {
    fn from_idents<'a>(idents: impl IntoIterator<Item = &'a Ident>) -> Self {
        let idents = Vec::from_iter(idents);
        let line = idents.last().map_or(0, |ident| ident.span().start().line);
        Self { segments: idents.iter().map(ToString::to_string).collect(), line }
    }
}

/// One leaf of a `use` item.
pub(crate) struct UseLeaf {
    pub(crate) path: SourcePath,
    /// The name that the leaf binds, or `None` for a glob.
    pub(crate) binding: Option<String>,
    pub(crate) is_reexport: bool,
}

/// Everything by which one module can refer to another. A `use` inside a block counts as the module's own.
#[derive(Default)]
pub(crate) struct References {
    pub(crate) use_leaves: Vec<UseLeaf>,
    /// The paths in types, expressions, patterns and macro arguments.
    pub(crate) paths: Vec<SourcePath>,
}

impl References {
    fn add_use_tree<'a>(&mut self, mut idents: Vec<&'a Ident>, tree: &'a UseTree, is_reexport: bool) {
        let (ident, alias) = match tree {
            UseTree::Path(path) => {
                idents.push(&path.ident);
                return self.add_use_tree(idents, &path.tree, is_reexport);
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|tree| self.add_use_tree(idents.clone(), tree, is_reexport));
            }
            UseTree::Glob(_) => {
                let path = SourcePath::from_idents(idents);
                return self.use_leaves.push(UseLeaf { path, binding: None, is_reexport });
            }
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(&rename.rename)),
        };
        if ident != "self" || idents.is_empty() {
            idents.push(ident);
        }
        let binding = alias.or(idents.last().copied()).map(ToString::to_string);
        self.use_leaves.push(UseLeaf { path: SourcePath::from_idents(idents), binding, is_reexport });
    }

    /// Adds every `a::b::c` in a macro's unparsed tokens.
    fn add_token_paths(&mut self, tokens: TokenStream) {
        let tokens = Vec::from_iter(tokens);
        let is_separator = |tokens: &[TokenTree]| {
            matches!(tokens, [TokenTree::Punct(first), TokenTree::Punct(second), ..]
                if first.as_char() == ':' && first.spacing() == Spacing::Joint && second.as_char() == ':')
        };
        for (index, token) in tokens.iter().enumerate() {
            match token {
                TokenTree::Group(group) => self.add_token_paths(group.stream()),
                TokenTree::Ident(first) => {
                    // A field, a method, a metavariable or `$crate` does not start a path of this module.
                    let has_prefix = matches!(&tokens[..index], [.., TokenTree::Punct(prefix)]
                        if matches!(prefix.as_char(), '.' | '$' | '#' | '\''));
                    if has_prefix || is_separator(&tokens[index.saturating_sub(2)..index]) {
                        continue;
                    }
                    let mut idents = vec![first];
                    let mut remaining = &tokens[index + 1..];
                    while is_separator(remaining)
                        && let Some(TokenTree::Ident(ident)) = remaining.get(2)
                    {
                        idents.push(ident);
                        remaining = &remaining[3..];
                    }
                    self.paths.push(SourcePath::from_idents(idents));
                }
                TokenTree::Punct(_) | TokenTree::Literal(_) => {}
            }
        }
    }
}

impl<'ast> Visit<'ast> for References {
    fn visit_item_use(&mut self, item: &'ast syn::ItemUse) {
        if item.leading_colon.is_none() && !is_test_only(&item.attrs) {
            self.add_use_tree(Vec::new(), &item.tree, !matches!(item.vis, Visibility::Inherited));
        }
    }

    fn visit_impl_item_fn(&mut self, item: &'ast syn::ImplItemFn) {
        if !is_test_only(&item.attrs) {
            visit::visit_impl_item_fn(self, item);
        }
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        if path.leading_colon.is_none() {
            self.paths.push(SourcePath::from_idents(path.segments.iter().map(|segment| &segment.ident)));
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, invocation: &'ast syn::Macro) {
        self.visit_path(&invocation.path);
        self.add_token_paths(invocation.tokens.clone());
    }

    fn visit_attribute(&mut self, _: &'ast Attribute) {}

    fn visit_visibility(&mut self, _: &'ast Visibility) {}
}

/// Whether `attributes` include `#[cfg(test)]` or `#[cfg(all(test, ..))]`.
pub(crate) fn is_test_only(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| match &attribute.meta {
        Meta::List(list) if list.path.is_ident("cfg") => {
            let predicate = list.tokens.to_string().replace(' ', "");
            predicate == "test" || predicate.starts_with("all(test,")
        }
        _ => false,
    })
}
