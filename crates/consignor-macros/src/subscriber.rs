//! `#[subscriber]`, which generates a `Handle`, its definition, and a function that unit tests can call.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::parse::{Parse, ParseStream};
use syn::spanned::Spanned;
use syn::{
    Error, FnArg, GenericArgument, Ident, ItemFn, LitStr, PathArguments, PathSegment, Result, ReturnType,
    Token, Type, parse_quote,
};

pub(crate) struct Arguments {
    input: TokenStream,
    has_reply: bool,
}

impl Parse for Arguments {
    fn parse(tokens: ParseStream<'_>) -> Result<Self> {
        let input = if let Some(name) = tokens.parse::<Option<LitStr>>()? {
            quote!(#name)
        } else {
            let expected =
                |e: Error| Error::new(e.span(), "expected a topic: its name in quotes, or its type");
            let topic: Type = tokens.parse().map_err(expected)?;
            quote_spanned!(topic.span()=> ::consignor::Inlet::of::<#topic>())
        };
        tokens.parse::<Option<Token![,]>>()?;
        let keyword: Option<Ident> = tokens.parse()?;
        if let Some(keyword) = keyword.as_ref().filter(|keyword| *keyword != "reply") {
            let remedy =
                "expected `reply`; settings go on the definition, as in `b.include(handler.group(..))`";
            return Err(Error::new(keyword.span(), remedy));
        }
        tokens.parse::<Option<Token![,]>>()?;
        Ok(Self { input, has_reply: keyword.is_some() })
    }
}

/// The parameters after the message.
#[derive(Default)]
struct Parameters {
    /// The argument for each parameter in `Handle::handle`.
    arguments: Vec<TokenStream>,
    /// The type of each parameter in the directly callable function.
    concrete_types: Vec<TokenStream>,
    slots: Vec<Ident>,
    slot_bounds: Vec<TokenStream>,
    state: Option<TokenStream>,
}

impl Parameters {
    fn add_parameter(&mut self, parameter: &mut Type) -> Result<()> {
        let last_segment = match parameter {
            Type::Reference(_) => {
                self.arguments.push(quote!(__context));
                self.concrete_types.push(quote!(#parameter));
                return Ok(());
            }
            Type::Path(path) => path.path.segments.last_mut(),
            _ => None,
        };
        match last_segment {
            Some(segment) if segment.ident == "Out" => self.add_slot(segment),
            Some(segment) if segment.ident == "State" && self.state.is_none() => {
                self.state = Some(quote!(#parameter));
                self.arguments.push(quote!(::core::clone::Clone::clone(&self.0)));
                self.concrete_types.push(quote!(#parameter));
                Ok(())
            }
            _ => Err(Error::new_spanned(
                parameter,
                "after its message, a handler takes `Out<..>` slots, one `State<..>` and `&mut Context<'_>`",
            )),
        }
    }

    fn add_slot(&mut self, out: &mut PathSegment) -> Result<()> {
        let malformed = Error::new_spanned(&*out, "write a slot as `Out<impl Publishes, Marker>`");
        let PathArguments::AngleBracketed(generics) = &mut out.arguments else { return Err(malformed) };
        let [GenericArgument::Type(Type::ImplTrait(policy)), GenericArgument::Type(marker)] =
            generics.args.iter().collect::<Vec<_>>()[..]
        else {
            return Err(malformed);
        };
        let slot = format_ident!("Slot{}", self.slots.len());
        let index = syn::Index::from(self.slots.len());
        let bounds = &policy.bounds;
        self.slot_bounds.push(quote!(#slot: ::consignor::OutEntry<#marker, Wire: #bounds>));
        self.arguments.push(quote!(::consignor::Out(::consignor::OutEntry::slot(&__outs.0.#index))));
        // `include(handler)` could not infer a type parameter, and this policy meets every slot's bound.
        self.concrete_types.push(quote!(::consignor::Out<'_, ::consignor::TransactionalPublish, #marker>));
        self.slots.push(slot);
        generics.args.insert(0, parse_quote!('_));
        Ok(())
    }
}

pub(crate) fn expand(attribute: &Arguments, mut function: ItemFn) -> Result<TokenStream> {
    let signature = &mut function.sig;
    let name = signature.ident.clone();
    if signature.asyncness.is_none() || signature.generics.type_params().next().is_some() {
        return Err(Error::new(name.span(), "a handler is an `async fn` without type parameters"));
    }
    let mut types = signature.inputs.iter_mut().map(|input| match input {
        FnArg::Typed(typed) => Ok(&mut *typed.ty),
        FnArg::Receiver(receiver) => {
            Err(Error::new_spanned(receiver, "for a handler with `self`, implement `Handle`"))
        }
    });
    let Some(Type::Reference(message)) = types.next().transpose()?.cloned() else {
        return Err(Error::new(
            name.span(),
            "a handler's first parameter is `&Message`, or `&[Message]` for a batch",
        ));
    };
    let input = &message.elem;
    let mut parameters = Parameters::default();
    types.try_for_each(|parameter| parameters.add_parameter(parameter?))?;
    let Parameters { arguments, concrete_types, slots, slot_bounds, state } = parameters;
    let parameter_names =
        Vec::from_iter((1..=arguments.len()).map(|index| format_ident!("__argument{index}")));
    let lifetimes = signature.generics.clone();

    let return_type = match &signature.output {
        ReturnType::Default => quote!(()),
        ReturnType::Type(_, return_type) => quote!(#return_type),
    };
    let returns = quote_spanned!(return_type.span()=> <#return_type as ::consignor::Returns<#input>>);
    let outs = if slots.is_empty() { quote!(()) } else { quote!(::consignor::Outs<(#(#slots,)*)>) };
    let state = state.unwrap_or_else(|| quote!(()));
    let mode = if attribute.has_reply { quote!(::consignor::Replying) } else { quote!(()) };
    let reply_call = attribute.has_reply.then(|| quote!(.reply()));
    let docs: Vec<_> = function.attrs.extract_if(.., |attribute| attribute.path().is_ident("doc")).collect();
    let visibility = std::mem::replace(&mut function.vis, syn::Visibility::Inherited);
    let handler = format_ident!("{}_handler", name);
    let inlet = &attribute.input;

    Ok(quote! {
        #[doc(hidden)]
        #[allow(non_camel_case_types, dead_code)]
        #visibility struct #handler(#state);

        impl #handler {
            #function
        }

        impl<#(#slots),*> ::consignor::Handle<#input, #returns::Reply, #outs> for #handler
        where #(#slot_bounds),*
        {
            async fn handle(
                &self,
                __input: &#input,
                __outs: &#outs,
                __context: &mut ::consignor::Context<'_>,
            ) -> ::core::result::Result<#returns::Reply, <#input as ::consignor::Input>::Outcome> {
                #returns::into_result(Self::#name(__input, #(#arguments),*).await, __input)
            }
        }

        impl ::consignor::DefineSubscriber for #handler {
            type In = #input;
            type Needs = #state;
            type Mode = #mode;

            fn define() -> ::consignor::Subscriber<Self, #input, #state, #mode> {
                ::consignor::Subscriber::with_state(#inlet, Self) #reply_call
            }
        }

        #(#docs)*
        #visibility fn #name #lifetimes (__input: #message, #(#parameter_names: #concrete_types),*)
            -> ::consignor::HandlerCall<#handler, impl ::core::future::Future<Output = #return_type>>
        {
            ::consignor::HandlerCall::new(#handler::#name(__input, #(#parameter_names),*))
        }
    })
}
