//! Rewrites a conversation into one that the chat template writes in full. A message that the template can write is
//! left as it is.

use std::collections::HashMap;

use serde_json::Value;

use super::capabilities::Capabilities;
use super::conversation::{Message, Role, append};
use super::tools::Tools;

/// `unlisted_tools` are the definitions that the template will not write itself.
pub fn adapt(mut messages: Vec<Message>, unlisted_tools: &[Value], can: &Capabilities, tools: &Tools) -> Vec<Message> {
    let dialect = tools.dialect;
    if !unlisted_tools.is_empty() {
        let instructions = dialect.instructions(unlisted_tools);
        match messages.iter_mut().take_while(|message| message.role == Role::System).last() {
            Some(system) => append(&mut system.content, "\n\n", &instructions),
            None => messages.insert(0, Message::new(Role::System, instructions)),
        }
    }
    if !can.any_call_ids {
        shorten_call_ids(&mut messages);
    }
    let (mut adapted, mut is_leading, mut last_role) = (Vec::<Message>::with_capacity(messages.len()), true, None);
    let count = messages.len();
    for (mut message, number) in messages.into_iter().zip(1..) {
        let (role, is_blank) = (message.role, message.content.trim().is_empty());
        if role == Role::Assistant && is_blank && message.tool_calls.is_empty() && !can.empty_answers && number < count
        {
            continue;
        }
        // Templates drop the thinking before the user's last turn, so a new one within a run of calls would change them.
        if role == Role::System
            && !can.later_system
            && let Some(result) = adapted.last_mut().filter(|last| last.role == Role::Tool)
        {
            append(&mut result.content, "\n\n", &message.content);
            continue;
        }
        is_leading &= role == Role::System;
        if role == Role::Assistant && !can.greetings && adapted.iter().all(|earlier| earlier.role == Role::System) {
            adapted.push(Message::new(Role::User, ""));
        }

        tools.prepare_calls(&mut message.tool_calls);
        let joins_answer = !can.repeated_roles && last_role == Some(Role::Assistant);
        let is_written = can.calls
            && (can.parallel_calls || message.tool_calls.len() == 1)
            && (can.text_with_calls || (is_blank && !joins_answer));
        if !message.tool_calls.is_empty() && !is_written {
            append(&mut message.content, "\n", &dialect.write_calls(&std::mem::take(&mut message.tool_calls)));
        }
        match role {
            Role::System if !(if is_leading { can.system } else { can.later_system }) => message.role = Role::User,
            Role::Tool if !can.results => message = Message::new(Role::User, dialect.write_result(&message.content)),
            _ => {}
        }
        let follows_result = last_role.replace(role) == Some(Role::Tool);
        let separator = match message.role {
            Role::System if is_leading && !can.leading_systems => Some("\n\n"),
            Role::User if role == Role::Tool && follows_result => Some("\n"),
            Role::User | Role::Assistant if !can.repeated_roles => Some("\n\n"),
            _ => None,
        };
        match (separator, adapted.last_mut()) {
            (Some(separator), Some(last)) if last.role == message.role && last.tool_calls.is_empty() => {
                append(&mut last.content, separator, &message.content);
                (last.reasoning, last.tool_calls) = (last.reasoning.take().or(message.reasoning), message.tool_calls);
            }
            _ => adapted.push(message),
        }
    }
    if !can.lasting_system {
        move_system_to_last_question(&mut adapted);
    }
    adapted
}

/// Mistral's older templates write the system message into the user's turn, but only if no other turn follows that.
fn move_system_to_last_question(messages: &mut Vec<Message>) {
    let question = messages.iter().rposition(|message| message.role == Role::User);
    if let Some(at) = question.filter(|&at| at + 1 < messages.len() && messages[0].role == Role::System) {
        let mut content = messages.remove(0).content;
        append(&mut content, "\n\n", &messages[at - 1].content);
        messages[at - 1].content = content;
    }
}

/// Numbers the ids that are not nine letters and digits in the order of their appearance, so that the prompt does not
/// depend on the client's ids, and a later turn keeps the numbers.
fn shorten_call_ids(messages: &mut [Message]) {
    let mut numbers = HashMap::new();
    for message in messages {
        let result_id = (message.role == Role::Tool).then(|| message.tool_call_id.get_or_insert_default());
        for id in message.tool_calls.iter_mut().map(|call| &mut call.id).chain(result_id) {
            if id.len() != 9 || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
                let next = numbers.len() + 1;
                *id = format!("{:09}", numbers.entry(std::mem::take(id)).or_insert(next));
            }
        }
    }
}
