//! The DNS messages that the name server reads and writes.

use std::net::Ipv4Addr;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};

use crate::policy::canonical;

const HEADER_LEN: usize = 12;

/// A guest's question.
pub struct Query<'a> {
    bytes: &'a [u8],
    id: u16,
    question: Question<'a>,
    /// Canonical.
    pub name: String,
}

impl<'a> Query<'a> {
    /// `None` for what is not one question.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let packet = Packet::parse(bytes).ok()?;
        let id = packet.id();
        let [question]: [Question; 1] = packet.questions.try_into().ok()?;
        Some(Self { bytes, id, name: canonical(&question.qname.to_string()), question })
    }

    /// An answer of our own. It has the addresses only if they were asked for.
    pub fn reply(&self, code: RCODE, addresses: &[Ipv4Addr]) -> Option<Vec<u8>> {
        let question = &self.question;
        let mut reply = Packet::new_reply(self.id);
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        *reply.rcode_mut() = code;
        reply.questions.push(question.clone());
        for &address in addresses.iter().filter(|_| question.qtype == TYPE::A.into()) {
            let data = RData::A(address.into());
            reply.answers.push(ResourceRecord::new(question.qname.clone(), CLASS::IN, 60, data));
        }
        reply.build_bytes_vec().ok()
    }

    /// The same question with nothing else in it that could carry data out.
    pub fn bare(&self) -> Option<Vec<u8>> {
        new_query(self.id, &self.name, self.question.qtype)
    }

    /// Mends the answer to [`bare`](Self::bare), since the guest may check that its question comes
    /// back in the case that it was asked in.
    pub fn restore_case(&self, answer: &mut [u8]) {
        let name = HEADER_LEN..HEADER_LEN + self.name.len() + 1;
        // They differ in more if the guest's name is compressed, or the resolver left it out.
        if let (Some(echo), Some(asked)) = (answer.get_mut(name.clone()), self.bytes.get(name))
            && echo.eq_ignore_ascii_case(asked)
        {
            echo.copy_from_slice(asked);
        }
    }
}

pub fn new_query(id: u16, name: &str, kind: QTYPE) -> Option<Vec<u8>> {
    let mut query = Packet::new_query(id);
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(Name::new_unchecked(name), kind, CLASS::IN.into(), false));
    query.build_bytes_vec().ok()
}

pub fn addresses_in(answer: &[u8]) -> Vec<Ipv4Addr> {
    let records = Packet::parse(answer).into_iter().flat_map(|packet| packet.answers);
    let address = |record: ResourceRecord| match record.rdata {
        RData::A(a) => Some(a.address.into()),
        _ => None,
    };
    records.filter_map(address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_changes_nothing_in_an_answer_but_the_case() {
        let restored = |name: &[u8]| {
            // The ID and flags also read as the name `a`.
            let bytes = [b"\x01a\0\0\0\x01\0\0\0\0\0\0", name, b"\0\x01\0\x01"].concat();
            let query = Query::parse(&bytes).unwrap();
            let mut answer = query.bare().unwrap();
            query.restore_case(&mut answer);
            answer[HEADER_LEN..][..5].to_vec()
        };
        assert_eq!(restored(b"\x01X\x01A\0"), b"\x01X\x01A\0");
        assert_eq!(restored(b"\x01x\xc0\0"), b"\x01x\x01a\0");
    }
}
