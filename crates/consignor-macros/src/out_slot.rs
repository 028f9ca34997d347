//! `#[derive(OutSlot)]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::punctuated::Punctuated;
use syn::{DeriveInput, Error, Ident, Result, Token, Type};

pub(crate) fn expand(input: &DeriveInput) -> Result<TokenStream> {
    let ident = &input.ident;
    let mut topics = Vec::new();
    let mut destination = quote!(Reads);
    for attribute in &input.attrs {
        if attribute.path().is_ident("publishes") {
            topics.extend(attribute.parse_args_with(Punctuated::<Type, Token![,]>::parse_terminated)?);
        } else if attribute.path().is_ident("destination") {
            let keyword: Ident = attribute.parse_args()?;
            if keyword != "Reads" && keyword != "Names" {
                return Err(Error::new(keyword.span(), "expected `Reads` or `Names`"));
            }
            destination = quote!(#keyword);
        }
    }
    if topics.is_empty() {
        return Err(Error::new(
            ident.span(),
            "list the topics of this slot: add `#[publishes(TopicA, TopicB)]`",
        ));
    }
    let name = ident.to_string();
    Ok(quote! {
        impl ::consignor::OutSlot for #ident {
            const NAME: &'static str = #name;
            const TOPICS: &'static [::consignor::TopicSpec] = &[#(<#topics as ::consignor::Topic>::SPEC),*];
            type Destination = ::consignor::#destination;
        }
        #(impl ::consignor::PublishedThrough<#ident> for #topics {})*
    })
}
